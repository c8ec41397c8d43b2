"""Results as HTML, plots and DataFrames. matplotlib and pandas are imported on first use."""
