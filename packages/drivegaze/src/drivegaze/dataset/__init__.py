"""The dataset on disk: its schema, its writer and its reader. `data_specs/dataset.md` is the specification."""
