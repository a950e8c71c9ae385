//! The mailbox through which a card hands expert misses to the CPU.
