//! One proposed token.

#[derive(Clone, Copy)]
pub struct Draft {
    pub token: u32,
    /// The estimated chance that it is accepted, if the drafts before it are.
    pub chance: f32,
}
