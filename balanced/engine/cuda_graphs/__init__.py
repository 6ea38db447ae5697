"""Capturing and replaying the engine's passes and its optimizer step as CUDA graphs."""
