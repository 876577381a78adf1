"""The stored state and every change to it, for our buffer and for TorchRL's."""
