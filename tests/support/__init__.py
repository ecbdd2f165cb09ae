"""What the tests share."""

from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORED = Path(__file__).parent.parent / "stored"
