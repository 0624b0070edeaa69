"""What a coordinator believes of its workers, their models and their caches."""
