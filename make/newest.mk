.PHONY: test-newest newest-verl newest-trl newest-openrlhf

NEWEST := .venv-newest
SHOW_VERSION := -c "import sys, importlib.metadata as installed; print(installed.version(sys.argv[1]))"
VERL_SETTINGS := -c "import importlib.metadata as installed; \
	print(installed.distribution('verl').locate_file('verl/trainer/config/_generated_ppo_trainer.yaml'))"

# $(call upgrade,HOST,ENVIRONMENT,PIP FLAGS) lays the host's newest release over one of the tests' environments.
define upgrade
	$(call layer,$(NEWEST)/$(1),$(2))
	$(NEWEST)/$(1)/bin/python -m pip install --quiet --upgrade --constraint constraints.txt $(3) $(1)
endef
# $(call check,HOST) is pytest beside that release, which is allowed though it is untested.
check = version=$$($(NEWEST)/$(1)/bin/python $(SHOW_VERSION) $(1)) && echo "$(1) $$version" \
	&& GRPO_PLUGINS_ALLOW_VERL=$$version GRPO_PLUGINS_ALLOW_TRL=$$version $(NEWEST)/$(1)/bin/python -m pytest

# The contracts and a short training run on each host's newest release. Not part of CI, which a release must not break.
test-newest:
	$(MAKE) --keep-going newest-verl newest-trl newest-openrlhf

# The diff shows verl's new settings and defaults. Each must work with a recipe, or be refused by name.
newest-verl: .venv/installed
	$(call upgrade,verl,.venv)
	-diff --unified=2 $$($(BIN)/python $(VERL_SETTINGS)) $$($(NEWEST)/verl/bin/python $(VERL_SETTINGS))
	$(call check,verl) tests/verl_host/test_contract.py tests/verl_host/test_agent_loop.py \
		tests/newest/test_verl_step.py

newest-trl: .venv-trl/installed
	$(call upgrade,trl,.venv-trl)
	$(call check,trl) tests/trl_host/test_contract.py \
		tests/trl_host/test_training.py::test_the_reward_rises

# The diff names its files by their hashes, so these fail on a new release until the diff is made again.
newest-openrlhf: .venv-openrlhf/installed
	$(call upgrade,openrlhf,.venv-openrlhf,--no-deps)
	$(call check,openrlhf) tests/openrlhf_host/test_patch.py::test_patch_verify_and_revert \
		tests/openrlhf_host/test_launch.py::test_the_defaults_on_record_are_the_parsers \
		tests/openrlhf_host/test_gradients.py::test_each_recipe_gives_the_methods_gradient
