"""Hard requirements: what an answer must be like to be returned at all."""
