.PHONY: effects-quick effects-probes effects-verl effects

EFFECTS = OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m benchmarks.effects

effects-quick: .venv/installed
	$(EFFECTS) quick

effects-probes: .venv/installed
	$(EFFECTS) probes

effects-verl: .venv/installed
	$(EFFECTS) verl

effects: .venv/installed
	$(EFFECTS) training $(if $(STUDIES),--studies $(STUDIES))
