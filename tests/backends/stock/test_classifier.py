import asyncio

import pytest
import torch
import transformers as tf

from rewardsteer import RewardModel
from rewardsteer.backends.base import Encoded
from rewardsteer.core.lease import CacheLease
from rewardsteer.engine.cpu.products import can_pack
from support import tiny

COMMON = {"vocab_size": tiny.VOCABULARY, "eos_token_id": tiny.END, "pad_token_id": 0, "num_labels": 1, "d_model": 32}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.2}
ENCODER_DECODERS = {
    "bart": tf.BartConfig(**COMMON, **BART),
    "t5": tf.T5Config(**COMMON, num_layers=1, d_ff=64, d_kv=8, decoder_start_token_id=0),
}


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder_scores_a_batch_as_stock_scores_each_text(name, tokenizer):
    torch.manual_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(ENCODER_DECODERS[name]).eval()
    classifier = RewardModel(model, tokenizer=tokenizer, format="response").classifier
    rows = [(5, 6, tiny.END), (5, tiny.END, 9, 8, tiny.END), (7, 8, 9, 10, tiny.END), (5, 6)]
    expected = [model(torch.tensor([row])).logits.item() for row in (*rows[:3], rows[0])]

    logits = asyncio.run(classifier.classify([Encoded(row) for row in rows], CacheLease()))

    assert [row[0] for row in logits] == pytest.approx(expected, abs=1e-4)
    assert (classifier.path != "torch products, transformers") == can_pack(model.device, model.dtype)
