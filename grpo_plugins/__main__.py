from grpo_plugins.cli import main

main()
