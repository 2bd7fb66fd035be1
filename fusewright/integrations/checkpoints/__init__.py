"""Reading quantised layers from safetensors files. docs/weights.md lists the layouts."""

from fusewright.integrations.checkpoints.checkpoint import Checkpoint
from fusewright.integrations.checkpoints.layer import Layer

__all__ = ["Checkpoint", "Layer"]
