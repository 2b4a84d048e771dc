"""`standardized`: a wrapper that lets a model take and give raw units."""
