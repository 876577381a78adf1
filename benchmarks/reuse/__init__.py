"""The parts of the study of experience reuse, which benchmarks/learning.py runs."""
