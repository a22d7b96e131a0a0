"""The lists that people type to remap classes, or save from a spreadsheet."""
