"""Rules for a checkpoint's names, and the ones that an error suggests."""

import io

import pytest
import torch
from safetensors.torch import save
from support import saved

import pt2kit
from pt2kit.errors import Pt2Error, Pt2Warning
from pt2kit.tools.weights.renaming import Renaming, suggest_rules


@pytest.mark.parametrize(
    ("rules", "name", "renamed"),
    [
        ({"gamma": "weight"}, "norm.gamma", "norm.weight"),
        ({"q": "k", "k": "q"}, "q.k.qk", "k.q.qk"),
        ({"a.b": "x", "a": "y"}, "a.b.a.c", "x.y.c"),
        ({"module.": ""}, "module.layer.0", "layer.0"),
        ({"a+": "b"}, "a+.aa", "b.aa"),
        (str.upper, "a.b", "A.B"),
    ],
)
def test_a_rule_replaces_whole_parts_once(rules, name, renamed):
    assert Renaming(rules)(name) == renamed


def layers(*names, shape=(4, 4)):
    return {name.format(n): shape for name in names for n in range(3)}


@pytest.mark.parametrize(
    ("unknown", "missing", "rules"),
    [
        (
            layers(
                *(f"h.{{}}.attn.{n}.weight" for n in ("self.query", "self.key", "output.dense"))
            ),
            layers(*(f"h.{{}}.attn.{n}_proj.weight" for n in "oqk")),
            {"self.query": "q_proj", "self.key": "k_proj", "output.dense": "o_proj"},
        ),
        (layers("h.{}.ln.gamma"), layers("h.{}.ln.weight"), {"gamma": "weight"}),
        (layers("bert.h.{}.w"), layers("h.{}.w"), {"bert": ""}),
        (layers("h.{}.w"), layers("blocks.{}.inner.w"), {"h": "blocks", "w": "inner.w"}),
        # Nothing tells these apart, and a wrong guess would give a wrong model.
        (layers("h.{}.w1", "h.{}.w3"), layers("h.{}.gate", "h.{}.up"), {}),
        (layers("h.{}.a"), layers("h.{}.b", shape=(4, 5)), {}),
        ({"pooler": (4,)}, {"cache": (4,)}, {}),
    ],
)
def test_suggestions(unknown, missing, rules):
    found, pairs = suggest_rules(unknown, missing, Renaming(), {})
    assert found == rules
    assert pairs == ({name: Renaming(rules)(name) for name in unknown} if rules else {})


def test_a_suggested_rule_spares_the_names_that_match():
    matching = {"mlp.dense.w": "mlp.dense.w", "mlp.proj.w": "mlp.proj.w"}
    rules, _ = suggest_rules({"attn.dense.w": (4,)}, {"attn.proj.w": (4,)}, Renaming(), matching)
    assert rules == {"attn.dense.w": "attn.proj.w"}


class Attention(torch.nn.Module):
    def __init__(self, seed, query, key):
        super().__init__()
        torch.manual_seed(seed)
        self.parts = torch.nn.ModuleDict({n: torch.nn.Linear(4, 4) for n in (query, key, "out")})

    def forward(self, x):
        query, key, out = self.parts.values()
        return out(query(x) - key(x))


def replaced(**options):
    archive = saved(torch.export.export(Attention(0, "q_proj", "k_proj"), (torch.ones(4),)))
    weights, out = save(Attention(1, "query", "key").state_dict()), io.BytesIO()
    done = pt2kit.replace_weights(io.BytesIO(archive), io.BytesIO(weights), out, **options)
    return done, pt2kit.load_module(out)(torch.ones(4))


@pytest.mark.parametrize("options", [{}, {"ignore_unknown": True}, {"partial": True}])
def test_following_the_hint_gives_the_checkpoints_model(options):
    with pytest.raises(Pt2Error, match="looks like 'parts.[qk]_proj") as caught:
        replaced(**options)
    done, answer = replaced(**caught.value.remedy.options)
    assert torch.equal(answer, Attention(1, "query", "key")(torch.ones(4)))
    assert (len(done.changed), done.unchanged, done.ignored) == (6, (), ())


def test_stale_weights_that_look_renamed_are_never_silent():
    with pytest.warns(Pt2Warning, match="keep their old values.*rename="):
        done, _ = replaced(partial=True, ignore_unknown=True)
    assert len(done.changed) == 2 and len(done.ignored) == 4
    assert done.missing == done.unchanged and len(done.missing) == 4


def test_wrong_rules_are_named():
    with pytest.raises(Pt2Error, match="would both be 'parts.q_proj"):
        replaced(rename={"query": "q_proj", "key": "q_proj"})
    with pytest.warns(Pt2Warning, match="'uery' renames nothing"), pytest.raises(Pt2Error):
        replaced(rename={"uery": "_proj"})
    with pytest.raises(TypeError, match="rename must be a dict"):
        replaced(rename=["query"])
