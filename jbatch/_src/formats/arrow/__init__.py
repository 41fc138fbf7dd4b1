"""Readers for Arrow tables, dataframes, Hugging Face datasets and Parquet files."""
