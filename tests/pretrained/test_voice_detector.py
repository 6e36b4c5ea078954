"""The streaming voice detector of the package ``silero-vad``, from its TorchScript file."""

import importlib.util
from pathlib import Path

import pytest
import torch
from cpp.building import needs_cmake
from cpp.c_api import module_of

import pt2kit

PACKAGE = importlib.util.find_spec("silero_vad")
pytestmark = [
    pytest.mark.slow,
    needs_cmake,
    pytest.mark.skipif(not (PACKAGE and hasattr(torch.jit, "load")), reason="needs silero-vad"),
]
RATE = 16000


def vowels_and_pauses(chunks):
    """A buzz through the resonances of an "ah", which comes and goes."""
    time = torch.arange(chunks * 512) / RATE
    phase = 2 * torch.pi * (120 + 20 * (5 * time).sin()).cumsum(0) / RATE
    harmonics = torch.arange(1, 30)[:, None]
    loudness = sum(1 / (1 + ((120 * harmonics - peak) / 90) ** 2) for peak in (700, 1200, 2600))
    voice = (loudness * (harmonics * phase).sin()).sum(0) * (6 * time).sin().clamp(min=0)
    return (0.1 * voice + 0.002 * torch.randn_like(time)).view(chunks, 1, 512)


@torch.no_grad()
def test_a_hundred_chunks_agree_from_python_and_c(tmp_path):
    torch.manual_seed(0)
    source = Path(PACKAGE.origin).parent / "data" / "silero_vad.jit"
    pt2kit.convert(source, path := tmp_path / "vad.pt2", inputs=[(torch.randn(1, 512), RATE)])
    chunks = vowels_and_pauses(100)
    expected, *answers = (
        torch.cat([model(chunk, RATE) for chunk in chunks])
        for model in (torch.jit.load(source), pt2kit.load_module(path), module_of(path))
    )
    assert expected.max() - expected.min() > 0.1
    print(f"The largest difference is {(torch.stack(answers) - expected).abs().max():.1e}")
    torch.testing.assert_close(answers, [expected] * 2, rtol=0, atol=1e-4)
