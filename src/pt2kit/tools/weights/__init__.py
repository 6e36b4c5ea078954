"""An archive's weights, out to safetensors and back in."""
