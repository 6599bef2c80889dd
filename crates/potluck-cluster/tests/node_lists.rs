use potluck_cluster::expand_node_list;
use proptest::prelude::*;

#[test]
fn lists() {
    for (list, names) in [
        ("a,b", "a b"),
        ("a b", "a b"),
        ("a,,b,", "a b"),
        ("a\r\nb,a", "a b a"),
        ("", ""),
        ("n[1,3,5-6]", "n1 n3 n5 n6"),
        ("n[8-11]", "n8 n9 n10 n11"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("n[1-003]", "n1 n2 n3"),
        ("n[9,010-011]", "n9 n010 n011"),
        ("n[3,1,2]", "n3 n1 n2"),
        ("n[99-100],gpu[01-02],login", "n99 n100 gpu01 gpu02 login"),
        ("r[1-2]-n[01,7]", "r1-n01 r1-n7 r2-n01 r2-n7"),
        ("ip-10-0-1-[5,17]", "ip-10-0-1-5 ip-10-0-1-17"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
    ] {
        assert_eq!(expand_node_list(list).unwrap().join(" "), names, "{list}");
    }
}

#[test]
fn an_error_names_the_list() {
    for list in ["n[3-1]", "n[]", "n[a-c]", "n[1,,2]", "n[[1-2]]", "n[1-65537]", "n[1", "n1]"] {
        assert!(expand_node_list(list).unwrap_err().message.contains(list), "{list}");
    }
}

#[test]
fn limits() {
    assert_eq!(expand_node_list("n[1-65536]").unwrap().len(), 65_536);
    for (list, why) in [
        ("n[0-18446744073709551615]".into(), "more than 65536 names"),
        ("[1-65536]".repeat(9), "more than 1048576 names"),
        ("n[1-65536],".repeat(17), "more than 1048576 names"),
        (format!("n[{}1]", "0".repeat(100_000)), "more than 253 bytes"),
    ] {
        let message = expand_node_list(&list).unwrap_err().message;
        assert!(message.contains(why) && message.len() < 200, "{message}");
    }
}

proptest! {
    #[test]
    fn no_name_keeps_a_bracket_or_a_separator(list in r"[\[\],019né -]{0,14}") {
        for name in expand_node_list(&list).unwrap_or_default() {
            prop_assert!(!name.is_empty() && !name.contains(['[', ']', ',', ' ']), "{}", name);
        }
    }
}
