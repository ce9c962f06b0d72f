"""The files and text conventions that the three packages exchange."""
