"""An `Example` keeps the values that it was given."""

import collections

import pytest
import torch
from replay.models import file_of

import pt2kit
from pt2kit import Example


def test_a_reused_buffer_gives_each_example_its_own_values():
    model, given, result = torch.nn.Linear(4, 2), torch.zeros(1, 4), torch.zeros(1, 2)
    with torch.inference_mode():
        examples = [Example((given.fill_(n),), outputs=result.copy_(model(given))) for n in (1, 2)]
    report = pt2kit.check(file_of(torch.export.export(model, (given,)), examples=examples))
    assert report and len(report.outputs) == 2


def test_containers_are_copied_too():
    x = torch.ones(2)
    batch, keywords = {"ids": [x]}, collections.UserDict(mask=x)
    example = Example((batch,), keywords, outputs={"y": (x * 2,)})
    batch["ids"].append(x.zero_())
    keywords.clear()
    (ids,) = example.args[0]["ids"]
    assert ids.all() and example.kwargs["mask"] is ids


@pytest.mark.parametrize("rows", [4, 100_000])
def test_strides_and_shared_memory_are_kept_but_not_the_rest_of_a_data_set(rows):
    data = torch.randn(rows, 6)
    views = data[-3:].t(), data[-2, ::2], data[-1].expand(5, 6), data[-1].view(torch.int16)
    copies = Example(views).args
    for view, copy in zip(views, copies, strict=True):
        assert torch.equal(view, copy) and view.stride() == copy.stride()
    assert copies[0].untyped_storage().nbytes() < 200
    copies[0].zero_()
    assert not any(copy.any() for copy in copies) and data.all()


def test_a_column_of_a_data_set_is_copied_alone():
    column = torch.randn(1000, 100)[:, 3]
    (copy,) = Example((column,)).args
    assert torch.equal(copy, column) and copy.untyped_storage().nbytes() == 4000
