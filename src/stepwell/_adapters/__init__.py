"""Each module translates `Pool`'s public interface to one ecosystem's. None steps anything."""
