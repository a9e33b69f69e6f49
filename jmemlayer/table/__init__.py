"""The functional `Table`: IDs, geometry, eviction, routing and updates."""
