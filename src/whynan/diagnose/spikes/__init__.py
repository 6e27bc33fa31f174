"""Explain a finite spike by experiment: the batch or the weights, which samples, and which operator."""
