"""From tasks to episodes, of one turn or many: the driver, transcripts, environments and actions."""
