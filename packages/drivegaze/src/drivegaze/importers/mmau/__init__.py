"""The importer of MM-AU, with the gaze maps of Drive-Gaze."""
