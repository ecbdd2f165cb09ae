"""Jobs over files of prompts that can be stopped at any moment and resumed."""
