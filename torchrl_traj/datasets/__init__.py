"""Loads datasets of whole episodes into a buffer, and computes tables and statistics of them.

An episode is read (``forms``, ``mappings``), gets TorchRL's key names (``names``, ``ambiguity``),
is converted to the buffer's columns (``conform``, ``flags``), and is written into a lane
(``packing``). ``loading`` chooses the capacity of a new buffer.
"""
