"""Times rewardsteer beside the published algorithms on stock transformers."""
