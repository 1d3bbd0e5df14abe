"""The `sc-ddboost` command."""
