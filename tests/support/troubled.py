"""The toy's reward, with what makes samples hard to store: failures that quote a key, and a reason full of markup."""

from grpo_plugins.toys.arithmetic import score

KEY_VARIABLE, KEY = "JUDGE_API_KEY", "sk-not-a-real-key-0123456789"
MARKUP = "\x1b[2J[bold red]Fine[/] <script>alert(1)</script>"
_calls = []


def reward(api_key, **row):
    _calls.append(None)
    if len(_calls) % 50 == 0:
        raise ConnectionError(f"the judge refused the key {api_key}")
    result = score(**row)
    return (result if isinstance(result, dict) else {"score": result, "acc": result}) | {"reason": MARKUP}
