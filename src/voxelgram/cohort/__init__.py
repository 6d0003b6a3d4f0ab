"""Find and check scans and tables; write and open the store."""
