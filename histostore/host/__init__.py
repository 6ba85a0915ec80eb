"""Files that the processes of one machine share: status files, markers and unsent batches."""
