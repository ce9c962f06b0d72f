"""Pure functions of gaze samples: event classification, alignment to frames and map rendering."""
