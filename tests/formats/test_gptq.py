import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


@pytest.mark.parametrize(
    ("bits", "codes", "words"),
    [
        (4, range(8), [0x76543210]),
        (2, [0, 1, 2, 3] * 4, [0xE4E4E4E4]),
        (3, [*range(8)] * 4, [0x88FAC688, 0xC688FAC6, 0xFAC688FA]),
        (8, [1, 2, 3, 255], [0xFF030201]),
    ],
)
def test_known_words(bits, codes, words):
    packed = wb.gptq.pack(torch.tensor(codes)[:, None], bits)
    assert packed.dtype == torch.int32
    assert (packed[:, 0].long() % 2**32).tolist() == words


@given(st.sampled_from([2, 3, 4, 8]), st.integers(0, 100), st.integers(0, 3), st.sampled_from([0, 1]))
def test_it_is_a_little_endian_stream_and_round_trips(bits, length, count, axis):
    rows = torch.randint(2**bits, (count, length), generator=torch.Generator().manual_seed(length))
    words = wb.gptq.pack(rows.movedim(1, axis), bits, axis)
    for row, packed in zip(rows.tolist(), words.movedim(axis, 1).tolist(), strict=True):
        stream = sum(code << bits * place for place, code in enumerate(row))
        assert sum(word % 2**32 << 32 * place for place, word in enumerate(packed)) == stream
    assert torch.equal(wb.gptq.unpack(words, bits, axis, length).movedim(axis, 1).long(), rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.gptq.pack(torch.tensor([8]), 3), "holds 0 to 7"),
        (lambda: wb.gptq.pack(torch.tensor([1]), 5), "bits is 5"),
        (lambda: wb.gptq.pack(torch.tensor([1.0]), 4), "codes has dtype"),
        (lambda: wb.gptq.unpack(torch.zeros(1).int(), 4, length=9), "length is 9"),
        (lambda: wb.gptq.unpack(torch.zeros(1).int(), 4, axis=1), "axis is 1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
