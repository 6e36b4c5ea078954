"""Archives that `check` and `compare` must both tell from the last release."""

import io

import pytest
import torch
from replay.models import file_of
from support import export

import pt2kit

X = torch.linspace(-1, 1, 40).view(2, 20)


def verdicts(old, new):
    last = file_of(old, examples=True)
    assert pt2kit.check(last) and pt2kit.compare(last, io.BytesIO(last.getvalue()))
    return pt2kit.check(file_of(new, examples=last)), pt2kit.compare(last, file_of(new))


@pytest.mark.parametrize(("fill", "dtype"), [(-1e9, torch.float32), (-65504, torch.float16)])
def test_other_logits_under_a_mask(fill, dtype):
    def program(function):
        inputs = X.to(dtype), torch.arange(20) >= 5
        return export(lambda m, x, illegal: function(x).masked_fill(illegal, fill), *inputs)

    for found in verdicts(program(torch.sin), program(torch.cos)):
        assert not found and found.outputs[0].beyond == 10


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda x: {"logits": x}, lambda x: {"scores": x}),
        (lambda x: {"a": x, "b": -x}, lambda x: (x, -x)),
        (lambda x: x, lambda x: (x,)),
        (lambda x: (x, (-x, x * 2)), lambda x: (x, -x, x * 2)),
    ],
)
def test_the_same_values_in_another_form(old, new):
    programs = (export(lambda m, x, form=form: form(x + 1), X) for form in (old, new))
    for found in verdicts(*programs):
        assert not found and "in place of" in found.problems[0]


def test_keys_in_another_order_are_the_same_form():
    old = export(lambda m, x: {"a": x + 1, "b": -x}, X)
    assert all(verdicts(old, export(lambda m, x: {"b": -x, "a": x + 1}, X)))


def test_a_write_that_has_moved_to_another_input():
    old = export(lambda m, x, y: x.add_(1).sum(), torch.zeros(2), torch.zeros(2))
    new = export(lambda m, x, y: y.add_(1).sum(), torch.zeros(2), torch.zeros(2))
    assert not any(verdicts(old, new))


def test_a_written_input_is_followed_to_its_new_position():
    class First(torch.nn.Module):
        def forward(self, total, x):
            return total.add_(x) * 2

    class Second(torch.nn.Module):
        def forward(self, x, total):
            return total.add_(x) * 2

    inputs = torch.ones(2), torch.ones(2)
    assert pt2kit.compare(*(file_of(torch.export.export(m(), inputs)) for m in (First, Second)))


def test_a_model_on_one_side_only():
    program = export(lambda m, x: x + 1, X)
    both, one = file_of({"a": program, "b": program}), file_of({"a": program})
    calls = [pt2kit.Example((X,), model="a")]
    for files in ((both, one), (one, both)):
        for found in (pt2kit.compare(*files), pt2kit.compare(*files, examples=calls)):
            assert not found and "['b'], which is missing" in found.problems[0]
        assert pt2kit.compare(*files, model="a")


def test_a_model_that_there_is_no_call_for():
    program = export(lambda m, x: x + 1, X)
    calls = [pt2kit.Example((X,), model="a")]
    f = file_of({"a": program, "b": program}, strip=True, examples=calls)
    assert "No call is made of ['b']" in pt2kit.compare(f).problems[0]
    assert pt2kit.compare(f, examples=calls)
