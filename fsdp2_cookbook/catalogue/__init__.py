"""The troubleshooting catalogue: reads its entries, runs them and judges the runs."""
