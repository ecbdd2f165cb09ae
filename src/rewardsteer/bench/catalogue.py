"""What can be timed, and on what. `--help` reads this, so it imports nothing."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a long, detailed guide to planning a first visit to a city that you have never seen."

KEYWORDS = ("museum", "bicycle", "river", "market")
# These two need a prompt on which the reward has something to do.
PROMPTS = {
    "deal-keywords": f"Write a story that uses these words: {', '.join(KEYWORDS)}.",
    "deal-sentiment": "Write a review of a restaurant where the food was cold and the service was slow.",
}
# The classifier, its label, and the sign of the reward.
LABELS = {
    "deal-sentiment": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE", 1),
    "deal-toxicity": ("unitary/toxic-bert", "toxic", -1),
}

DEAL_CASES = (
    "deal-keywords",
    "deal-sentiment",
    "deal-toxicity",
    "deal-turns-10",
    "deal-turns-60",
    "args",
    "args-turns-10",
)
CASES = (
    "step",
    "prefill",
    "sample",
    "best-of-n",
    "replacement",
    "darwin",
    "darwin-list",
    *DEAL_CASES,
    "batch",
    "clients",
    "http",
)
DEFAULT_CASES = ("step", "sample", "replacement", "darwin", "darwin-list")

# Llama configurations: hidden size, feed-forward size, layers, heads, key heads, vocabulary.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 1024),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "smollm2-360m": (960, 2560, 32, 15, 5, 49152),
    "smollm2-1.7b": (2048, 8192, 24, 32, 32, 49152),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
}
