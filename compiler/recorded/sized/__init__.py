"""Probes come in, and one program for all their sizes goes out."""
