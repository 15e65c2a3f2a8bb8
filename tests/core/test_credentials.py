from grpo_plugins.credentials import Secrets, references


def test_secrets_are_found_by_their_names():
    variables = {"HF_TOKEN": "hf_0123456789", "MINE": "mine-0123456789", "X_API_KEY": "EMPTY", "HOME": "/home/someone"}
    settings = {"r.api_key_env": "MINE", "r.kwargs.api_key": "typed-0123456789", "data.prompt_key": "question"}
    text = "hf_0123456789 mine-0123456789 typed-0123456789 http://me:word@host EMPTY question /home/someone"
    hidden = "[secret] [secret] [secret] http://[secret]@host EMPTY question /home/someone"
    assert Secrets(variables, settings).hidden_in(text) == hidden


def test_a_log_loses_its_secrets_and_nothing_else(tmp_path):
    secrets = Secrets({"MINE": "sk-(0123)+456", "HOME": "/home/someone"}, {"r.api_key": "${oc.env:MINE,none}"})
    (log := tmp_path / "log").touch()
    secrets.blank_in_file(log)
    log.write_bytes(b"\xff 'sk-(0123)+456' /home/someone\nsk-(0123)+456")
    secrets.blank_in_file(log)
    assert log.read_bytes() == b"\xff '*************' /home/someone\n*************"


def test_only_a_secret_setting_becomes_a_reference():
    variables = {"MINE": "mine-0123456789", "HF_TOKEN": "hf_0123456789", "PROMPT_KEY": "question", "X_KEY": "EMPTY"}
    settings = {"a.api_key": "mine-0123456789", "b.Authorization": "Bearer hf_0123456789", "c.api_key": "EMPTY"}
    settings |= {"data.prompt_key": "question", "d.password": None}
    expected = {"a.api_key": "${oc.env:MINE}", "b.Authorization": "Bearer ${oc.env:HF_TOKEN}"}
    assert references(settings, variables) == expected
