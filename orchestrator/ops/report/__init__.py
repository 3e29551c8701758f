"""`sandloop report`: one HTML page about a run, which needs no network and no other file."""
