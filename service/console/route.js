// The page's place, kept in the URL's fragment: a model, perhaps a version, and a tab.

export const currentRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const linkTo = (route) => `#${new URLSearchParams(Object.entries(route).filter(([, value]) => value))}`;
