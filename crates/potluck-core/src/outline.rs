//! Names the first difference between the outlines of two pipelines.
//!
//! An outline is a list of paths, such as `dataset.transform.size`, each with a short text. A part
//! comes before the parts that hold it. A text is a small value, such as `224`, or a description
//! and a digest, such as `Resize #1a2b3c4d`. Either half of the latter may be left out.

use std::collections::HashMap;

/// A path and its text.
pub type Entry = (String, String);

const DIGEST_DIGITS: usize = 8;

/// The first difference in words, such as `dataset.transform.size: 224 against 192`.
///
/// It is `None` if all the paths that both outlines have agree. The result has no control
/// characters, since an outline may come from another process.
pub fn first_difference(ours: &[Entry], theirs: &[Entry]) -> Option<String> {
    let (our_texts, their_texts) = (by_path(ours), by_path(theirs));
    let differing = |(path, _): &Entry| {
        let (our_text, their_text) = (our_texts[path.as_str()], *their_texts.get(path.as_str())?);
        our_text.differs_from(their_text).then_some((our_text.words, their_text.words))
    };
    let first = &ours.iter().find(|entry| differing(entry).is_some())?.0;
    let missing = missing_before(first, ours, &their_texts)
        .or_else(|| missing_before(first, theirs, &our_texts));
    let innermost = missing.unwrap_or(first);
    // If two objects are of different classes, that says more than any of their attributes.
    let mut outermost_first = ours.iter().rev().filter(|(whole, _)| holds(whole, innermost));
    let described = outermost_first.find_map(|entry| {
        let (our_words, their_words) = differing(entry)?;
        let is_telling = our_words != their_words && ![our_words, their_words].contains(&"");
        is_telling.then(|| format!("{}: {our_words} against {their_words}", entry.0))
    });
    let words = described.unwrap_or_else(|| match missing {
        Some(path) => format!("{path} is missing from one of them"),
        None => format!("{first} differs"),
    });
    Some(words.replace(char::is_control, "?"))
}

#[derive(Clone, Copy)]
struct Text<'a> {
    words: &'a str,
    digest: Option<&'a str>,
}

impl<'a> Text<'a> {
    fn parse(text: &'a str) -> Self {
        let is_digest =
            |it: &str| it.len() == DIGEST_DIGITS && it.bytes().all(|it| it.is_ascii_hexdigit());
        match text.rsplit_once('#') {
            Some((words, digest)) if is_digest(digest) => {
                Self { words: words.trim_end(), digest: Some(digest) }
            }
            _ => Self { words: text, digest: None },
        }
    }

    /// Where there are digests, only they are compared, because objects of two classes may declare
    /// the same fingerprint.
    fn differs_from(self, other: Self) -> bool {
        self.digest != other.digest || (self.digest.is_none() && self.words != other.words)
    }
}

fn by_path(outline: &[Entry]) -> HashMap<&str, Text<'_>> {
    outline.iter().map(|(path, text)| (path.as_str(), Text::parse(text))).collect()
}

/// Looks for a path that `other` lacks, but only before `end`. Outlines are cut off at a size
/// limit, so after their first difference a path may be missing for that reason alone.
fn missing_before<'a>(
    end: &str,
    outline: &'a [Entry],
    other: &HashMap<&str, Text<'_>>,
) -> Option<&'a String> {
    let mut paths = outline.iter().map(|(path, _)| path).take_while(|path| *path != end);
    paths.find(|path| !other.contains_key(path.as_str()))
}

/// Whether the path `part` is `whole`, or leads into it.
fn holds(whole: &str, part: &str) -> bool {
    part.strip_prefix(whole)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[', ' ', '(']))
}
