from rewardsteer.core.prose import count_words, ends_sentence, line_ends, sentence_ends

__all__ = ["count_words", "ends_sentence", "line_ends", "sentence_ends"]
