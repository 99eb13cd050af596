"""Snakemake finds the executor here."""
