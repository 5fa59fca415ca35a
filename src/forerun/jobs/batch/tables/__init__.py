"""Tables in and out: CSV and .xlsx files, and the columns that a batch adds to them."""
