"""Pretrained decoders from transformers, behind the model protocol."""
