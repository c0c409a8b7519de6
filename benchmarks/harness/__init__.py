"""What all suites share: graphs and data, the contenders, timing and the report."""
