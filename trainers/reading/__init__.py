"""Users' logs and catalogues, parsed, checked and sorted."""
