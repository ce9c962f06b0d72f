"""The presentation of scores: terminal tables, JSON, publication tables and the HTML report."""
