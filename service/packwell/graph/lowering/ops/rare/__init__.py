"""Operations that only NumPy computes, by family. Each one's size is known before it runs."""
