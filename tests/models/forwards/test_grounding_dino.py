import pytest
import torch
from transformers.models.grounding_dino import modeling_grounding_dino as stock

from accel_detr.models.forwards.grounding_dino import phrase_structure
from tests.support.tiny import V5


@pytest.mark.parametrize("length", [1, 2, 3, 8, 20])
def test_phrases_of_random_prompts_equal_stock(length):
    ids = torch.tensor([0, 7, 7, 7, 102, 1012, 1029])[torch.randint(7, (200, length))]
    ids[:, 0] = 101
    separators = torch.tensor(stock.SPECIAL_TOKENS)
    expected = stock.generate_masks_with_special_tokens_and_transfer_map(ids, *[separators] * V5)
    torch.testing.assert_close(phrase_structure(torch.isin(ids, separators)), expected)
