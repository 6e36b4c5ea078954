"""JSON that was edited at random and has sound CRCs: it loads or gives a `Pt2Error`."""

import contextlib
import io
import json
import random
import traceback
import warnings

import pytest
from container.zips import ours
from safety import specimens as s
from safety.fuzzing import mutate
from safety.isolation import in_child
from support import members as members_of
from support import rezipped
from versions.corpus import all_cases

import pt2kit

_BATCH = 200


def _edited(forms, seed):
    rng = random.Random(seed)
    members = rng.choice(forms)
    main = s.WHOLE if s.WHOLE in members else s.PROGRAM
    name = rng.choice([main] * 8 + [s.WEIGHTS, s.MANIFEST])
    text = mutate.mutate_json(json.dumps(members[name]), rng)
    if name == s.MANIFEST:
        return ours({**s.unzipped(s.sealed(members)), name: text.encode()})
    return s.sealed({**members, name: json.loads(text)})


def _load_fully(f):
    for node in pt2kit.load(f).graph.nodes:
        node.meta.get("val")


def _sweep(forms, seeds):
    warnings.simplefilter("ignore")
    loaded, escaped = 0, []
    for seed in seeds:
        data = _edited(forms, seed)
        for use in (_load_fully, pt2kit.load_module, s.LOADERS["convert"], pt2kit.verify):
            try:
                with contextlib.suppress(pt2kit.Pt2Error):
                    use(io.BytesIO(data))
                    loaded += use is _load_fully
            except Exception:
                escaped.append(f"seed {seed}: {traceback.format_exc(-2)}")
    return loaded, escaped


@pytest.mark.parametrize("count", [400, pytest.param(6000, marks=pytest.mark.slow)])
def test_nonsense_raises_only_our_errors(count):
    data = s.saved(s.varied())
    _load_fully(io.BytesIO(data))
    forms, loaded, escaped = [s.editable(data), s.editable(s.in_our_form(data))], 0, []
    for start in range(0, count, _BATCH):
        more, others = in_child(_sweep, forms, range(start, start + _BATCH))
        loaded, escaped = loaded + more, escaped + others
    assert not escaped, "\n".join(escaped)
    assert count / 20 < loaded < count / 2


def test_planning_nonsense_raises_only_our_errors():
    newest = [case.path for case in all_cases() if case.version.startswith("2.13.")]
    archives, planned = [members_of(path.read_bytes()) for path in newest], 0
    for rng in map(random.Random, range(1500)):
        files = dict(rng.choice(archives))
        name = next(name for name in files if name.startswith("models/"))
        files[name] = mutate.mutate_json(files[name].decode(), rng)
        with contextlib.suppress(pt2kit.Pt2Error), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pt2kit.convert(rezipped(files), io.BytesIO(), cpp=True)
            planned += 1
    assert 100 < planned < 1000
