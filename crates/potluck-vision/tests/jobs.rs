//! Python's tests compare the pixels with torchvision's. These hold for any job at all.

use potluck_vision::{Filter, Format, Image, Job, Rectangle, Renderer};
use proptest::prelude::*;

fn rectangle() -> impl Strategy<Value = Rectangle> {
    let start = || prop_oneof![20 => 0..6_u32, 1 => Just(u32::MAX)];
    (start(), start(), 0..12_u32, 0..12_u32).prop_map(|(left, top, width, height)| Rectangle {
        left,
        top,
        width,
        height,
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn a_job_keeps_a_plain_colour_or_is_refused(
        crop in rectangle(),
        window in rectangle(),
        size in (0..40_u32, 0..40_u32),
        (is_bicubic, flips_horizontally, flips_vertically) in any::<(bool, bool, bool)>(),
    ) {
        let (bytes, format) = ([10, 200, 255].repeat(16 * 16), Format::Planes);
        let filter = if is_bicubic { Filter::Bicubic { goes_across_first: flips_vertically } } else { Filter::Bilinear };
        let job = Job { crop, size, filter, window, flips_horizontally, flips_vertically, format };
        let mut output = vec![0; job.output_bytes().unwrap()];
        let image = Image { bytes: &bytes, width: 16, height: 16 };
        let fits = |it: Rectangle, (width, height): (u32, u32)| {
            it.width * it.height > 0
                && it.left.saturating_add(it.width) <= width
                && it.top.saturating_add(it.height) <= height
        };
        let is_done = Renderer::default().render(image, &job, &mut output).is_ok();
        prop_assert_eq!(is_done, fits(crop, (16, 16)) && fits(window, size));
        let expected = [10, 200, 255].map(|level| vec![level; output.len() / 3]).concat();
        prop_assert!(!is_done || output == expected);
    }
}
