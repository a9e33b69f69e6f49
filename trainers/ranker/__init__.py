"""The reference ranker, which is the default model. It uses the public interface alone."""
